# libgk: the core and the kernels, with no Lua in it.
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)

file(GLOB sources CONFIGURE_DEPENDS runtime/*.c layout/*.c ops/*.c io/*.c)
add_library(gk SHARED ${sources})
target_include_directories(gk PUBLIC include ../kernels/include PRIVATE .)
target_compile_definitions(gk PRIVATE GK_VERSION="${PROJECT_VERSION}")
target_link_libraries(gk PRIVATE gk_kernels PkgConfig::JANSSON Threads::Threads m)
target_link_options(gk PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL LINKER:--as-needed)
set_target_properties(gk PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINKER_LANGUAGE C)

install(TARGETS gk LIBRARY DESTINATION lib)
install(DIRECTORY include/ DESTINATION include)
