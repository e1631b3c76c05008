engram_part(description USES formats)
