# The bindings, three ways: libgk_lua for hosts, gk.so for a stock interpreter, and the gk program.

# The results are cached, so the prefix keeps them apart from those of a host that also finds Lua.
pkg_search_module(GK_LUA REQUIRED IMPORTED_TARGET lua5.4>=5.4.4 lua-5.4>=5.4.4 lua54>=5.4.4)

file(GLOB runtime_bindings CONFIGURE_DEPENDS bind/runtime/*.c)
file(GLOB op_bindings CONFIGURE_DEPENDS bind/ops/*.c)
file(GLOB interpreter CONFIGURE_DEPENDS embed/*.c)
file(GLOB program CONFIGURE_DEPENDS cli/*.c)
file(GLOB_RECURSE modules CONFIGURE_DEPENDS gk/*.lua)

add_custom_command(
  OUTPUT sources.c
  COMMAND ${CMAKE_COMMAND} -DROOT=${CMAKE_CURRENT_SOURCE_DIR}/gk -DOUTPUT=sources.c
          -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS embed.cmake ${modules})

# Each bind/ops/NAME.c defines open_NAME, and open_ops calls them all.
set(declarations "")
set(calls "")
foreach(file IN LISTS op_bindings)
  cmake_path(GET file STEM name)
  string(APPEND declarations "void open_${name}(const tables *t);\n")
  string(APPEND calls "  open_${name}(t);\n")
endforeach()
file(CONFIGURE OUTPUT open_ops.c @ONLY CONTENT [[
#include "bind/bind.h"

@declarations@
void open_ops(const tables *t) {
@calls@}
]])

add_library(gk_bindings OBJECT ${runtime_bindings} ${op_bindings}
            ${CMAKE_CURRENT_BINARY_DIR}/open_ops.c ${CMAKE_CURRENT_BINARY_DIR}/sources.c)
target_include_directories(gk_bindings PRIVATE . include ../kernels ${GK_LUA_INCLUDE_DIRS})
target_link_libraries(gk_bindings PRIVATE gk)

add_library(gk_lua SHARED $<TARGET_OBJECTS:gk_bindings> ${interpreter})
target_include_directories(gk_lua PRIVATE .)
add_library(gk::lua ALIAS gk_lua)
target_include_directories(gk_lua PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(gk_lua PUBLIC gk PkgConfig::GK_LUA PRIVATE m)
set_target_properties(gk_lua PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} EXPORT_NAME lua)

# It takes Lua from the interpreter that loads it. An exported tensor, and with it the context and
# its threads, can outlive the Lua state, so it must stay loaded when that closes.
add_library(gk_module MODULE $<TARGET_OBJECTS:gk_bindings>)
add_library(gk::module ALIAS gk_module)
target_link_libraries(gk_module PRIVATE gk m)
target_link_options(gk_module PRIVATE LINKER:-z,nodelete)
set_target_properties(gk_module PROPERTIES PREFIX "" OUTPUT_NAME gk EXPORT_NAME module)

# The program carries its own Lua parts, and the annotated sources that help() reads.
pkg_check_modules(GK_EDIT REQUIRED IMPORTED_TARGET libedit)
file(GLOB program_modules CONFIGURE_DEPENDS cli/*.lua meta/*.lua)
add_custom_command(
  OUTPUT program_sources.c
  COMMAND ${CMAKE_COMMAND} -DROOT=${CMAKE_CURRENT_SOURCE_DIR} -DOUTPUT=program_sources.c
          -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS embed.cmake ${modules} ${program_modules})

add_executable(gk_program ${program} embed/require.c ${CMAKE_CURRENT_BINARY_DIR}/program_sources.c)
add_executable(gk::program ALIAS gk_program)
target_include_directories(gk_program PRIVATE .)
target_link_libraries(gk_program PRIVATE gk_lua PkgConfig::GK_EDIT)
set_target_properties(gk_program PROPERTIES OUTPUT_NAME gk EXPORT_NAME program)
