engram_part(backends/host USES interface)
