engram_part(formats USES base)
