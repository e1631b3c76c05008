engram_part(onnx_ops USES device)
