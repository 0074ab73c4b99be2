# What `cmake --install` installs, and CPack's packages: a .deb, or a tarball of the static build.
# Every path is relative to the prefix, so an installed tree can be moved.

# These also go into the build folder, which makes it a prefix for find_package.
include(CMakePackageConfigHelpers)
set(package_folder share/cmake/mlower)
write_basic_package_version_file(${package_folder}/mlower-config-version.cmake
  COMPATIBILITY SameMinorVersion ARCH_INDEPENDENT)
configure_file(cmake/mlower-config.cmake ${package_folder}/ COPYONLY)
configure_file(cmake/mlower-functions.cmake ${package_folder}/ COPYONLY)
configure_file(docs/mlower.1.in mlower.1 @ONLY)

# An LLVM outside the loader's own folders stays within reach, before and after the install.
set_target_properties(mlower PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)

# In a wheel, the prefix is the virtual environment that pip installs it into.
set(bin bin)
set(share share)
if(SKBUILD)
  set(bin ${SKBUILD_SCRIPTS_DIR})
  set(share ${SKBUILD_DATA_DIR}/share)
endif()

install(TARGETS mlower DESTINATION ${bin})
install(DIRECTORY ${PROJECT_BINARY_DIR}/${package_folder}/ DESTINATION ${share}/cmake/mlower)
install(FILES frontend/description.schema.json DESTINATION ${share}/mlower)
install(DIRECTORY examples DESTINATION ${share}/mlower)
install(FILES ${PROJECT_BINARY_DIR}/mlower.1 DESTINATION ${share}/man/man1)
install(FILES README.md CHANGELOG.md DESTINATION ${share}/doc/mlower)
install(DIRECTORY docs DESTINATION ${share}/doc/mlower FILES_MATCHING PATTERN *.md PATTERN *.svg)

# The notices are those of the very libraries that were linked, as their packages give them.
function(install_notice name file)
  if(EXISTS ${file})
    install(FILES ${file} DESTINATION ${share}/doc/mlower/notices RENAME ${name}.txt)
  elseif(MLOWER_STATIC)
    message(WARNING "${file} is missing: add the notice of ${name} before you distribute this build")
  endif()
endfunction()

string(REGEX MATCH "^[0-9]+" llvm_major ${MLOWER_LLVM_VERSION})
install_notice(LLVM /usr/share/doc/llvm-${llvm_major}-dev/copyright)
install_notice(Apache-2.0 /usr/share/common-licenses/Apache-2.0)
install_notice(cJSON /usr/share/doc/libcjson-dev/copyright)
if(MLOWER_STATIC)
  install_notice(zlib /usr/share/doc/zlib1g-dev/copyright)
  install_notice(zstd /usr/share/doc/libzstd-dev/copyright)
  install_notice(ncurses /usr/share/doc/libncurses-dev/copyright)
  set(CPACK_GENERATOR TGZ)
else()
  set(CPACK_GENERATOR DEB)
endif()

set(CPACK_PACKAGE_FILE_NAME mlower-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The mlower project")
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "gcc | c-compiler, libc6-dev, binutils")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "cmake, gcc-aarch64-linux-gnu")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
  "mlower reads a neural network written as JSON, with PyTorch's spelling, and\nbuilds a small executable or C library for CPUs or CUDA GPUs.")
include(CPack)
