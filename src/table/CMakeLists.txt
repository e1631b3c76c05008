find_library(URING_LIBRARY uring REQUIRED)
engram_part(table USES description device LINKS ${URING_LIBRARY})
