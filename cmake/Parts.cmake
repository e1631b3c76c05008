# engram_part(<folder under src> [USES <parts>...] [LINKS <libraries>...])
#
# Makes the target engram_<name> from every source in the current folder and below. A part sees the
# headers of the parts that it uses and no others: its include path holds one link to each folder.
function(engram_part folder)
  cmake_parse_arguments(PART "" "" "USES;LINKS" ${ARGN})
  get_filename_component(name ${folder} NAME)
  set(target engram_${name})

  set(root ${PROJECT_BINARY_DIR}/parts/${name})
  get_filename_component(parent ${root}/${folder} DIRECTORY)
  file(MAKE_DIRECTORY ${parent})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${root}/${folder} SYMBOLIC)

  list(TRANSFORM PART_USES PREPEND engram_)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.cu)
  if(sources)
    add_library(${target} STATIC ${sources})
    target_link_libraries(${target} PRIVATE engram_options ${PART_LINKS})
    set(scope PUBLIC)
  else()
    add_library(${target} INTERFACE)
    set(scope INTERFACE)
  endif()
  target_include_directories(${target} ${scope} ${root} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(${target} ${scope} ${PART_USES})
endfunction()
