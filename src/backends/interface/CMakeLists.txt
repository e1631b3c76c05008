engram_part(backends/interface USES ops onnx_ops)
