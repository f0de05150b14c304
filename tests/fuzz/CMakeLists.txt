# One program per parser. In the build of run.sh, libFuzzer drives it; in any other, replay.c does,
# as a test.
add_library(fuzz_trial OBJECT folder.c trial.c)
target_link_libraries(fuzz_trial PUBLIC gk)
add_library(fuzz_replay OBJECT replay.c)
target_link_libraries(fuzz_replay PRIVATE gk)
add_custom_target(fuzzers)

if(GK_SANITIZE MATCHES fuzzer)
  target_link_options(gk PRIVATE LINKER:-z,undefs)  # clang puts its runtimes in the program alone
endif()

foreach(name IN ITEMS npy npz safetensors index sparse csv json tokenizer)
  set(seeds ${CMAKE_CURRENT_BINARY_DIR}/seeds/${name})
  file(MAKE_DIRECTORY ${seeds})
  add_executable(${name}_fuzzer ${name}_fuzzer.c)
  target_link_libraries(${name}_fuzzer PRIVATE fuzz_trial)
  set_target_properties(${name}_fuzzer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_dependencies(fuzzers ${name}_fuzzer gk_program)
  if(GK_SANITIZE MATCHES fuzzer)
    target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
  else()
    target_link_libraries(${name}_fuzzer PRIVATE fuzz_replay)
    add_test(NAME ${name}_fuzzer COMMAND sh -c [["$1" "$2" "$3" "$4" && "$5" "$4"]] sh
             $<TARGET_FILE:gk_program> ${CMAKE_CURRENT_SOURCE_DIR}/seeds.lua ${name} ${seeds}
             $<TARGET_FILE:${name}_fuzzer>)
  endif()
endforeach()
