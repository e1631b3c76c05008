engram_part(checkpoint USES core)
