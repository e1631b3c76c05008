engram_part(backends/interface USES ops)
