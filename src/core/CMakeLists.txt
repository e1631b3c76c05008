engram_part(core USES math)
target_link_libraries(engram_core PUBLIC fmt::fmt Threads::Threads)
