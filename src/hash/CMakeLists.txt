engram_part(hash USES batch description)
