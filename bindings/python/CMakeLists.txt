find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# The build tree holds an importable package, laid out as the installed one is.
set(ENGRAM_PYTHON_PACKAGE ${PROJECT_BINARY_DIR}/python/flash_engram CACHE INTERNAL "")
file(MAKE_DIRECTORY ${ENGRAM_PYTHON_PACKAGE})

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(engram_python NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(engram_python PRIVATE engram engram_options)
set_target_properties(engram_python PROPERTIES
  OUTPUT_NAME _native
  LIBRARY_OUTPUT_DIRECTORY ${ENGRAM_PYTHON_PACKAGE}
  INSTALL_RPATH $ORIGIN
  BUILD_WITH_INSTALL_RPATH ON)
add_custom_command(TARGET engram_python POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_FILE:engram>
          ${ENGRAM_PYTHON_PACKAGE}/$<TARGET_SONAME_FILE_NAME:engram>)

# Links, so that an edit needs no build. Those of deleted files must not linger.
file(GLOB stale ${ENGRAM_PYTHON_PACKAGE}/*.py ${ENGRAM_PYTHON_PACKAGE}/*.pyi)
if(stale)
  file(REMOVE ${stale})
endif()
file(GLOB modules CONFIGURE_DEPENDS flash_engram/*.py flash_engram/*.pyi flash_engram/py.typed)
foreach(module ${modules})
  get_filename_component(name ${module} NAME)
  file(CREATE_LINK ${module} ${ENGRAM_PYTHON_PACKAGE}/${name} SYMBOLIC)
endforeach()
