engram_part(layer USES mixer)
