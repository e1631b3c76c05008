engram_part(batch USES description device)
