engram_part(backends/host USES mixer onnx_ops)
