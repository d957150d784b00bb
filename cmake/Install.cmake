# Headers, the library and its package config. A wheel carries all three inside the Python package.
include(CMakePackageConfigHelpers)

set(install_root .)
if(TENSORSMITH_PYTHON)
  set(install_root tensorsmith)
endif()
set(library_folder ${install_root}/lib)
set(config_folder ${library_folder}/cmake/tensorsmith)
cmake_path(NORMAL_PATH config_folder)

if(APPLE)
  set(own_folder @loader_path)
else()
  set(own_folder $ORIGIN)
endif()
set_target_properties(tensorsmith PROPERTIES INSTALL_RPATH ${own_folder})

install(TARGETS tensorsmith EXPORT tensorsmith
  LIBRARY DESTINATION ${library_folder}
  INCLUDES DESTINATION ${install_root}/include)
install(DIRECTORY include/tensorsmith DESTINATION ${install_root}/include)
install(EXPORT tensorsmith NAMESPACE tensorsmith:: FILE tensorsmithConfig.cmake
  DESTINATION ${config_folder})
write_basic_package_version_file(tensorsmithConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/tensorsmithConfigVersion.cmake DESTINATION ${config_folder})
