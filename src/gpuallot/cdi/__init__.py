"""The Container Device Interface: the files through which cards reach containers."""
