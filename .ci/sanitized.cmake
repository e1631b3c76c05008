# A sanitized build takes half the time without optimisation, and only these parts are too slow so.
cmake_language(DEFER CALL target_compile_options engram_cpu PRIVATE -O1)
cmake_language(DEFER CALL target_compile_options engram_reference PRIVATE -O1)
