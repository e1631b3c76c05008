# A user's project, built against the installed library.
cmake_minimum_required(VERSION 3.22)
project(Consumer LANGUAGES C CXX)

find_package(FlashEngram 0.1 REQUIRED)

add_executable(from_c main.c)
add_executable(from_cpp main.cpp)
target_compile_features(from_cpp PRIVATE cxx_std_20)
target_link_libraries(from_c PRIVATE FlashEngram::engram)
target_link_libraries(from_cpp PRIVATE FlashEngram::engram)
