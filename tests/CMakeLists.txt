# One cmocka program per file in c/. They may look inside the kernels' headers.
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

file(GLOB sources CONFIGURE_DEPENDS c/*_test.c)
foreach(source IN LISTS sources)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_include_directories(${name} PRIVATE ../kernels)
  target_link_libraries(${name} PRIVATE gk PkgConfig::CMOCKA Threads::Threads m)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

# The library does not export its planner.
target_sources(strips_test PRIVATE ../core/layout/strip_plan.c)
target_include_directories(strips_test PRIVATE ../core)

# It lends the CPU the calls of a device with graphs.
target_include_directories(graph_test PRIVATE ../core)

target_compile_definitions(repl_test PRIVATE GK_PROGRAM="$<TARGET_FILE:gk_program>")
add_dependencies(repl_test gk_program)

find_program(CXX_PROGRAM NAMES c++ clang++)
if(CXX_PROGRAM)
  add_test(NAME header_is_cxx WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
           COMMAND ${CXX_PROGRAM} -std=c++11 -Wall -Wextra -pedantic -Werror -fsyntax-only
                   -Icore/include -Ikernels/include -x c++ core/include/gk.h)
endif()
