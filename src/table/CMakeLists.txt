find_library(URING_LIBRARY uring REQUIRED)
engram_part(table USES core LINKS ${URING_LIBRARY})
