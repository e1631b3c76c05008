engram_part(table USES core)
