find_package(hwy REQUIRED)
engram_part(backends/cpu USES host LINKS hwy::hwy)
