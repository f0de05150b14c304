# One cmocka program per file in c/. They may look inside the kernels' headers.
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(JSON_C REQUIRED IMPORTED_TARGET json-c)
pkg_search_module(GK_LUA REQUIRED IMPORTED_TARGET lua5.4>=5.4.4 lua-5.4>=5.4.4 lua54>=5.4.4)

file(GLOB sources CONFIGURE_DEPENDS c/*_test.c)
foreach(source IN LISTS sources)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_include_directories(${name} PRIVATE
    $<TARGET_PROPERTY:gk_kernels,INTERFACE_INCLUDE_DIRECTORIES>)
  target_link_libraries(${name} PRIVATE gk PkgConfig::CMOCKA Threads::Threads m)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

# The library does not export these parts.
target_sources(capacity_test PRIVATE ../kernels/cpu/capacity.c)
target_sources(dots_test PRIVATE
  ../kernels/cpu/loops.c ../kernels/cpu/pool.c ../kernels/cpu/capacity.c)
target_compile_options(dots_test PRIVATE -fopenmp-simd)
target_sources(group_norm_tiling_test PRIVATE ../kernels/ops/group_norm/tiling.c)
target_sources(pool_test PRIVATE ../kernels/cpu/pool.c ../kernels/cpu/capacity.c)
set_tests_properties(pool_test PROPERTIES TIMEOUT 120)  # its failures are hangs
target_sources(bsr_plan_test PRIVATE ../core/ops/sparse_matmul/bsr_plan.c)
target_include_directories(bsr_plan_test PRIVATE ../core)
target_sources(attention_schedule_test PRIVATE ../core/ops/attention/schedule.c)
target_include_directories(attention_schedule_test PRIVATE ../core)

# It is linked from gk's objects, not its libraries, so that the linker can redirect their calls.
# absent.c keeps out the CUDA runtime, whose calls would be redirected too.
get_target_property(libraries_of_gk gk LINK_LIBRARIES)
set_property(TARGET allocation_test PROPERTY LINK_LIBRARIES
  ${libraries_of_gk} PkgConfig::CMOCKA PkgConfig::GK_LUA)
target_sources(allocation_test PRIVATE
  $<TARGET_OBJECTS:gk> $<TARGET_OBJECTS:gk_bindings> $<TARGET_OBJECTS:gk_lua> ../kernels/cuda/absent.c)
target_include_directories(allocation_test PRIVATE ../core/include ../lua/include)
target_link_options(allocation_test PRIVATE
  LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=strdup,--wrap=posix_memalign,--wrap=free
  LINKER:--wrap=lua_gc)
set_target_properties(allocation_test PROPERTIES LINKER_LANGUAGE C)
set_tests_properties(allocation_test PROPERTIES WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})

# A libgk whose GPUs and NCCL are mocks. The same soname lets it stand in when it is preloaded.
add_library(mock_gpu MODULE mock/gpu.c $<TARGET_OBJECTS:gk>)
target_include_directories(mock_gpu PRIVATE ../core)
target_link_libraries(mock_gpu PRIVATE ${libraries_of_gk})
target_link_options(mock_gpu PRIVATE LINKER:-soname,$<TARGET_SONAME_FILE_NAME:gk>)
set_target_properties(mock_gpu PROPERTIES
  LINKER_LANGUAGE C LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

# The specs preload it, to kill a save at a chosen point.
add_library(mock_killer MODULE mock/killer.c)
target_link_libraries(mock_killer PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(mock_killer PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

# It runs on a stand-in for OpenBLAS, which is in a folder where nothing else finds it.
add_library(mock_blas SHARED c/mock_blas.c)
set_target_properties(mock_blas PROPERTIES OUTPUT_NAME openblas SOVERSION 0
  C_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/mock)
target_link_libraries(blas_test PRIVATE mock_blas)

# It lends the CPU the calls of a device with graphs.
target_include_directories(graph_test PRIVATE ../core)

# It compares gk's declarations with NCCL's header, and is skipped where there is none.
target_include_directories(nccl_test PRIVATE ../core)
target_include_directories(nccl_test SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
set_tests_properties(nccl_test PROPERTIES SKIP_RETURN_CODE 77)

target_compile_definitions(repl_test PRIVATE GK_PROGRAM="$<TARGET_FILE:gk_program>")
add_dependencies(repl_test gk_program)

target_link_libraries(options_test PRIVATE gk_lua ${CMAKE_DL_LIBS})
target_compile_definitions(options_test PRIVATE GK_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

foreach(name calls embedding old_lua sharing threads values)
  target_link_libraries(${name}_test PRIVATE gk_lua)
endforeach()
target_include_directories(interop_test PRIVATE ../core)
target_include_directories(interop_test SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_include_directories(threads_test SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
set_tests_properties(threads_test PROPERTIES TIMEOUT 120)  # if a cancel is lost, it never ends

add_test(NAME layers COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/c/layers.sh $<TARGET_OBJECTS:gk>
         WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} COMMAND_EXPAND_LISTS)
add_test(NAME build COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/c/build.sh)
add_test(NAME new_dtype COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/c/new_dtype.sh ${CMAKE_C_COMPILER})

# The example hosts check their own results, but for the service, which has a spec.
function(add_host name)
  add_executable(host_${name} ../scripts/hosts/${name}.c)
  target_link_libraries(host_${name} PRIVATE ${ARGN})
  set_target_properties(host_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endfunction()
add_host(c_only gk)
add_host(own_state gk_lua)
add_host(interpreter gk_lua)
add_host(service gk_lua Threads::Threads)
foreach(name c_only own_state interpreter)
  add_test(NAME host_${name} COMMAND host_${name})
endforeach()

# Programs written for the release, which come from git's history, must run on this build.
foreach(part hosts scripts names)
  add_test(NAME release_${part}
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/release/run.sh ${PROJECT_BINARY_DIR} ${part})
  set_tests_properties(release_${part} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()

find_program(CXX_PROGRAM NAMES c++ clang++)
if(CXX_PROGRAM)
  add_test(NAME header_is_cxx WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
           COMMAND ${CXX_PROGRAM} -std=c++11 -Wall -Wextra -pedantic -Werror -fsyntax-only
                   -Icore/include -Ikernels/include -x c++ lua/include/gk_lua.h)
endif()

add_subdirectory(fuzz)
if(GK_CUDA AND CMAKE_CUDA_COMPILER)
  add_subdirectory(mock/cuda)
endif()
