engram_part(ops USES description batch device)
