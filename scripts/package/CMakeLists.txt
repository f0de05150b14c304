# The installed tree and its tarball. Each file finds the others by a relative path, so the tree
# can be moved.
if(PROJECT_IS_TOP_LEVEL)
  # The tree has one shape on every system, unless a packager asks for lib64 or the like.
  set(CMAKE_INSTALL_LIBDIR lib CACHE STRING "Libraries (lib)")
endif()
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(GK_INSTALL_MODULEDIR "" CACHE STRING "The module for a stock interpreter (LIBDIR/lua/5.4)")

set(module_dir ${CMAKE_INSTALL_LIBDIR}/lua/5.4)
if(GK_INSTALL_MODULEDIR)
  set(module_dir ${GK_INSTALL_MODULEDIR})
endif()
set(scripts_dir ${CMAKE_INSTALL_DATADIR}/gk/scripts)
set(cmake_dir ${CMAKE_INSTALL_LIBDIR}/cmake/gk)
set(pkgconfig_dir ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# The way from one installed folder to another. Each is absolute, or relative to the prefix.
function(gk_path_between from to result)
  cmake_path(ABSOLUTE_PATH from BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} NORMALIZE)
  cmake_path(ABSOLUTE_PATH to BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} NORMALIZE)
  cmake_path(RELATIVE_PATH to BASE_DIRECTORY ${from} OUTPUT_VARIABLE path)
  set(${result} ${path} PARENT_SCOPE)
endfunction()

# ---- Binaries and headers ----

# For a binary that must find libgk.
function(gk_install_binary target folder export)
  gk_path_between(${folder} ${CMAKE_INSTALL_LIBDIR} to_libraries)
  set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH $ORIGIN/${to_libraries})
  install(TARGETS ${target} EXPORT ${export} DESTINATION ${folder})
endfunction()

install(TARGETS gk EXPORT gk-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
gk_install_binary(gk_program ${CMAKE_INSTALL_BINDIR} gk-targets)
gk_install_binary(gk_module ${module_dir} gk-targets)
gk_install_binary(gk_lua ${CMAKE_INSTALL_LIBDIR} gk-lua-targets)

foreach(part core kernels lua)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/${part}/include/ TYPE INCLUDE FILES_MATCHING PATTERN *.h)
endforeach()

# ---- Scripts, definitions for editors, and the manual ----

# The shell scripts, which have no such ending, work on a checkout only. So does gk_torch's build.
install(DIRECTORY ${PROJECT_SOURCE_DIR}/scripts/ DESTINATION ${scripts_dir}
        FILES_MATCHING REGEX "\\.(lua|py|c|cpp|h|json)$"
        PATTERN package EXCLUDE PATTERN gk_torch EXCLUDE PATTERN __pycache__ EXCLUDE)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/lua/meta DESTINATION ${CMAKE_INSTALL_DATADIR}/gk)
# The parts written in Lua carry their own annotations. Only editors read this copy, whose folder
# has another name so that they do not take it for the module.
install(DIRECTORY ${PROJECT_SOURCE_DIR}/lua/gk/ DESTINATION ${CMAKE_INSTALL_DATADIR}/gk/meta/parts)
install(FILES ${PROJECT_SOURCE_DIR}/README.md DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/gk)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/gk)
# The manual links to ../scripts.
file(RELATIVE_PATH to_scripts ${CMAKE_INSTALL_FULL_DATAROOTDIR}/doc/gk
     ${CMAKE_INSTALL_FULL_DATADIR}/gk/scripts)
file(CREATE_LINK ${to_scripts} ${CMAKE_CURRENT_BINARY_DIR}/scripts SYMBOLIC)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/scripts DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/gk)

# ---- pkg-config ----

gk_path_between(${pkgconfig_dir} ${CMAKE_INSTALL_LIBDIR} to_libraries)
gk_path_between(${pkgconfig_dir} ${CMAKE_INSTALL_INCLUDEDIR} to_headers)
gk_path_between(${pkgconfig_dir} ${module_dir} to_module)
gk_path_between(${pkgconfig_dir} ${scripts_dir} to_scripts)
foreach(file gk.pc gk-lua.pc)
  configure_file(${file}.in ${file} @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${file} DESTINATION ${pkgconfig_dir})
endforeach()

# ---- find_package ----

configure_file(gk-config.cmake.in gk-config.cmake @ONLY)
write_basic_package_version_file(gk-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/gk-config.cmake
              ${CMAKE_CURRENT_BINARY_DIR}/gk-config-version.cmake DESTINATION ${cmake_dir})
install(EXPORT gk-targets NAMESPACE gk:: DESTINATION ${cmake_dir})
install(EXPORT gk-lua-targets NAMESPACE gk:: DESTINATION ${cmake_dir})

# ---- The tarball. A project that contains gk makes its own. ----

if(PROJECT_IS_TOP_LEVEL)
  set(devices cpu)
  if(CMAKE_CUDA_COMPILER_LOADED)
    set(devices cuda)
  endif()
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME gk-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR}-${devices})
  set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
  set(CPACK_STRIP_FILES ON)
  # Out of CMake's sight, or it would offer a source package with every build folder in it.
  set(CPACK_SOURCE_OUTPUT_CONFIG_FILE ${CMAKE_CURRENT_BINARY_DIR}/unused.cmake)
  include(CPack)
endif()
