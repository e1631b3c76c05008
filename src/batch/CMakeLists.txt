engram_part(batch USES device)
