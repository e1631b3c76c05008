find_library(URING_LIBRARY uring REQUIRED)
engram_part(table USES formats device LINKS ${URING_LIBRARY})
