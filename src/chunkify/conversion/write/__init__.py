"""Cut the new cases into tasks and run them; compare and repair what is stored."""
