"""The compiled code. It takes raw addresses, so it is called only through checked interfaces."""
