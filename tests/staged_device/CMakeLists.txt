add_library(staged_device SHARED staged_device.cpp)
target_include_directories(staged_device PUBLIC . PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(staged_device PRIVATE tensorsmith)
