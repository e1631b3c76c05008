find_package(nlohmann_json REQUIRED)
find_package(ICU REQUIRED COMPONENTS uc)
find_path(PROTOZERO_INCLUDE_DIR protozero/pbf_reader.hpp REQUIRED)

engram_part(checkpoint USES core LINKS nlohmann_json::nlohmann_json ICU::uc)
target_include_directories(engram_checkpoint SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR})
