engram_part(backends/reference USES host)
