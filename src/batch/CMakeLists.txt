engram_part(batch USES base)
