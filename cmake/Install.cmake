# Two layouts: the Python package when pip drives the build, and the usual prefix otherwise.

# The library holds ggml's codebooks, if it was built with them, and their licence asks to go along.
function(install_gguf_licence folder)
  get_target_property(licence engram_formats GGUF_LICENCE)
  if(licence)
    install(FILES ${licence} DESTINATION ${folder}/licenses/gguf)
  endif()
endfunction()

if(SKBUILD)
  # Everything lies in the package's folder, and finds the library beside it.
  set(parts engram engram_cli engram_onnxruntime engram_python)
  set_target_properties(${parts} PROPERTIES INSTALL_RPATH $ORIGIN)
  install(TARGETS ${parts}
    RUNTIME DESTINATION flash_engram
    LIBRARY DESTINATION flash_engram NAMELINK_SKIP)

  # A wheel carries other libraries' code, and so their licences.
  file(STRINGS apt-packages.txt packages REGEX "^(lib|nlohmann)")
  foreach(package ${packages})
    install(FILES /usr/share/doc/${package}/copyright
      DESTINATION ${SKBUILD_METADATA_DIR}/licenses/${package} OPTIONAL)
  endforeach()
  file(GLOB licence ${nanobind_DIR}/../../nanobind-*.dist-info/licenses/LICENSE)
  install(FILES ${licence} DESTINATION ${SKBUILD_METADATA_DIR}/licenses/nanobind)
  install_gguf_licence(${SKBUILD_METADATA_DIR})
  return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(engram_cli PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
install(TARGETS engram_cli)
install(TARGETS engram EXPORT FlashEngram)
install(DIRECTORY include/engram TYPE INCLUDE)
install(TARGETS engram_onnxruntime LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
install_gguf_licence(${CMAKE_INSTALL_DOCDIR})

# The library's dependencies are all private, so the exported target is the whole package.
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/FlashEngram)
install(EXPORT FlashEngram NAMESPACE FlashEngram:: FILE FlashEngramConfig.cmake
  DESTINATION ${package})
write_basic_package_version_file(FlashEngramConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/FlashEngramConfigVersion.cmake DESTINATION ${package})

# Paths relative to the file itself stay right under `cmake --install --prefix`, and after a move.
file(RELATIVE_PATH pkgconfig_to_include
  ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/flash-engram.pc.in flash-engram.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/flash-engram.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
