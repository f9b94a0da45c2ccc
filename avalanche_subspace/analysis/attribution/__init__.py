"""Attribution of forgetting: splitting the rise of an old loss over the layers and over the directions."""
