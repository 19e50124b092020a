"""Shorter vectors. All sites use one public, linear map, so that masks still cancel."""
