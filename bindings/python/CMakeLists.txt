# Only a wheel's build names the stable ABI's component, and only from Python 3.12 on. Without it,
# nanobind ignores STABLE_ABI.
find_package(Python 3.11 REQUIRED
  COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# The build tree holds an importable package, laid out as the installed one is.
set(ENGRAM_PYTHON_PACKAGE ${PROJECT_BINARY_DIR}/python/flash_engram CACHE INTERNAL "")
file(MAKE_DIRECTORY ${ENGRAM_PYTHON_PACKAGE})

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(engram_python STABLE_ABI NB_SUPPRESS_WARNINGS ${sources})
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

# The engines' plug-ins, and the entry points by which an engine finds them on PYTHONPATH.
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/flash_engram_engines
  ${PROJECT_BINARY_DIR}/python/flash_engram_engines SYMBOLIC)
set(project_file ${PROJECT_SOURCE_DIR}/pyproject.toml)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${project_file})
execute_process(COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/cmake/entry_points.py
  ${project_file} ${PROJECT_BINARY_DIR}/python COMMAND_ERROR_IS_FATAL ANY)
