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
