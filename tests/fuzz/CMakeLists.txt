# Other builds only compile it, as it has no main function without libFuzzer.
add_library(catalog_fuzzing OBJECT catalog_fuzzer.cpp)
target_include_directories(catalog_fuzzing PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(catalog_fuzzing PUBLIC tensorsmith)
if(TENSORSMITH_SANITIZE MATCHES fuzzer)
  add_executable(catalog_fuzzer)
  target_link_libraries(catalog_fuzzer PRIVATE catalog_fuzzing)
  target_link_options(catalog_fuzzer PRIVATE -fsanitize=fuzzer)
endif()
