# Tests of the CUDA back end that need no GPU, since its libraries are mocks.
add_library(mock_driver SHARED driver.c)
set_target_properties(mock_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# It is linked from gk's objects, so that the linker can redirect their calls to its MOCK functions.
add_executable(cuda_device_test device_test.c $<TARGET_OBJECTS:gk>)
target_include_directories(cuda_device_test PRIVATE ../../../core/include)
target_include_directories(cuda_device_test SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(cuda_device_test PRIVATE
  $<TARGET_PROPERTY:gk,LINK_LIBRARIES> gk_kernels mock_driver PkgConfig::CMOCKA Threads::Threads m)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS device_test.c)
file(READ device_test.c source)
string(REGEX MATCHALL "MOCK\\(cuda[A-Za-z]+" mocked "${source}")
list(TRANSFORM mocked REPLACE "MOCK\\((.+)" "LINKER:--wrap=\\1,--wrap=\\1_v2")
target_link_options(cuda_device_test PRIVATE ${mocked})
set_target_properties(cuda_device_test PROPERTIES
  LINKER_LANGUAGE C RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_test(NAME cuda_device_test COMMAND cuda_device_test)

# The mock must come before a real driver on the library path, where NVIDIA's containers put one.
set(mock_first "LD_LIBRARY_PATH=path_list_prepend:${CMAKE_CURRENT_BINARY_DIR}")
set_tests_properties(cuda_device_test PROPERTIES ENVIRONMENT_MODIFICATION "${mock_first}"
  TIMEOUT 120)  # one failure is an endless wait

# With a driver that is too old, the program says once why it uses the CPU, unless it was told to.
function(add_old_driver_test name device output)
  add_test(NAME ${name} COMMAND gk_program -e "gk.ones({1}) print(gk.device(), gk.info().gpus)")
  set_tests_properties(${name} PROPERTIES PASS_REGULAR_EXPRESSION "^${output}cpu\t0\n$"
    ENVIRONMENT "GK_DEVICE=${device}" ENVIRONMENT_MODIFICATION "${mock_first}")
endfunction()
add_old_driver_test(old_driver "" "gk: warning: running on the CPU[^\n]* CUDA 11.8,[^\n]*\n")
add_old_driver_test(old_driver_and_chosen_cpu cpu "")
