find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

engram_part(mixer USES hash table)
target_include_directories(engram_mixer SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
