# Writes the text of FILES to OUTPUT, as the table that frontend/embedded.h declares.
set(code "#include \"frontend/embedded.h\"\n\nconst EmbeddedFile embedded_files[] = {\n")
foreach(file IN LISTS FILES)
  file(READ ${file} hex HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${hex}")
  string(APPEND code "    {\"${file}\", \"${escaped}\"},\n")
endforeach()
file(WRITE ${OUTPUT} "${code}    {0},\n};\n")
