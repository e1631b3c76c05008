engram_part(math)
