"""Speed and memory"""
