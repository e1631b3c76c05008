engram_part(ops USES core)
