# embed_files(<target> <table> <folder> <file>...) puts text files into the target, as a table of
# EmbeddedFile (ir/embed.h). Their paths are relative to the folder.
function(embed_files target table folder)
  foreach(file IN LISTS ARGN)
    string(MAKE_C_IDENTIFIER ${file} name)
    string(APPEND definitions "EMBED(${name}, CONTENTS_OF(\"${folder}/${file}\"));\n")
    string(APPEND rows "    {\"${file}\", ${name}},\n")
  endforeach()
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${table}.c)
  configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/embedded.c.in ${source} @ONLY)
  list(TRANSFORM ARGN PREPEND ${folder}/ OUTPUT_VARIABLE paths)
  set_property(SOURCE ${source} PROPERTY OBJECT_DEPENDS ${paths})
  target_sources(${target} PRIVATE ${source})
endfunction()
