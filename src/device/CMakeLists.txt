engram_part(device USES base)
