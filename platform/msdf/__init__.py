"""msdf"""
