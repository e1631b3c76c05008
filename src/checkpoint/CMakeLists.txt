find_package(nlohmann_json REQUIRED)
engram_part(checkpoint USES core LINKS nlohmann_json::nlohmann_json)
