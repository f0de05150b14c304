# The package's C part, and gk's two libraries beside it. pip runs this; see pyproject.toml.
cmake_minimum_required(VERSION 3.26)
project(gk_torch LANGUAGES C)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.SABIModule)

set(root ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
set(CMAKE_INSTALL_RPATH $ORIGIN)
add_subdirectory(${root} gk EXCLUDE_FROM_ALL)

file(GLOB sources CONFIGURE_DEPENDS native/*.c)
Python_add_library(_native MODULE USE_SABI 3.10 WITH_SOABI ${sources})
set_target_properties(_native PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_include_directories(_native PRIVATE ${root}/core ${DLPACK_INCLUDE_DIR})
target_link_libraries(_native PRIVATE gk::lua)

# A wheel holds no links, so each library is one file under the name that the loader asks for.
foreach(library gk gk_lua)
  set_property(TARGET ${library} PROPERTY VERSION)
endforeach()
install(TARGETS _native gk gk_lua LIBRARY DESTINATION gk_torch NAMELINK_SKIP)
