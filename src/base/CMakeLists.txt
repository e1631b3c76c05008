engram_part(base)
target_link_libraries(engram_base PUBLIC fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})
