# libgk: the core and the kernels, with no Lua in it.
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
# json-c must version its symbols, or its own calls would reach Jansson's. It does from 0.15 on, and
# in RHEL 9's build of 0.14.
pkg_check_modules(JSON_C REQUIRED IMPORTED_TARGET json-c>=0.14)
# Of the zip libraries, minizip needs only zlib; libzip would load OpenSSL at every start.
pkg_check_modules(MINIZIP REQUIRED IMPORTED_TARGET minizip)
pkg_check_modules(LIBPNG REQUIRED IMPORTED_TARGET libpng>=1.6.22)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)
find_path(LIBCSV_INCLUDE_DIR csv.h REQUIRED)  # libcsv has no pkg-config file
find_library(LIBCSV_LIBRARY csv REQUIRED)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS runtime/*.c layout/*.c ops/*.c io/*.c text/*.c dist/*.c)
add_library(gk SHARED ${sources} unsized.c)
add_library(gk::gk ALIAS gk)
target_include_directories(gk PRIVATE . PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/kernels/include>)
target_include_directories(gk SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR} ${LIBCSV_INCLUDE_DIR})
target_compile_definitions(gk PRIVATE GK_VERSION="${PROJECT_VERSION}")
# Jansson comes before json-c, so that the two function names that they share are Jansson's.
target_link_libraries(gk PRIVATE
  gk_kernels PkgConfig::JANSSON PkgConfig::JSON_C PkgConfig::MINIZIP PkgConfig::LIBPNG
  PkgConfig::PCRE2 PkgConfig::UTF8PROC ${LIBCSV_LIBRARY}
  Threads::Threads m ${CMAKE_DL_LIBS})
target_link_options(gk PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL LINKER:--as-needed)
# Tests that are linked from gk's objects take its libraries from here, so other folders must see them.
set_target_properties(PkgConfig::MINIZIP PkgConfig::LIBPNG PkgConfig::PCRE2 PkgConfig::UTF8PROC
  PROPERTIES IMPORTED_GLOBAL TRUE)
set_target_properties(gk PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINKER_LANGUAGE C)
